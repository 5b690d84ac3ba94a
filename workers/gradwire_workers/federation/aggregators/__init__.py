"""Robust aggregators."""
