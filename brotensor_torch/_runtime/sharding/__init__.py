"""Runs ops on DTensors. It is imported at the first such call, since importing DTensor takes a second."""
