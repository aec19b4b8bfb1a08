"""Checking and preparing the arguments of one call, and binding a class to one engine."""
