"""Generators and checks for test_random_graphs.py."""
