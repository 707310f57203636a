"""Gymnasium environments: reading their spaces, and stepping them."""
