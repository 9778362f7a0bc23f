"""Thin adapters from training frameworks to the monitor."""
