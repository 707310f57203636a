# @package buffer
relabel: null
