"""The functions of other kernel packages, with their signatures, on our ops. Import the module that you need."""
