"""Tools for running, testing and measuring Steelyard. Not part of the installed package."""
