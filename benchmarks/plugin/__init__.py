"""What each piece gains in a program that only imports it, beside the plain thing it replaces."""
