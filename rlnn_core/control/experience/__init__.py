"""Collecting, checking and storing the steps taken in an environment."""
