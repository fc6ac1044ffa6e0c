"""Tests of what lies above the backends."""
