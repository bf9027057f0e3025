"""The ops, a module for each family: public functions beside their shape and dtype rules."""
