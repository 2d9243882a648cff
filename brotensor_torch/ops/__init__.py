"""Each family's typed functions, gradients and autocast rules. Import the functions from the package itself."""
