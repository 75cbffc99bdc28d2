"""A seeded random program of driver calls, and the comparison of its traces."""
