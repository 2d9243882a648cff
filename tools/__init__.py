"""Commands for working on the project. The Makefile runs them."""
