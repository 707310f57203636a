# Every op of the package synchronises before and after itself, and nothing is captured.
sync: true
