"""The training loop: acting, stepping the environments, updating and evaluating."""
