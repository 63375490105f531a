"""Reservations, geometry and chunks: memory within one process."""
