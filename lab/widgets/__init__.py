"""The dashboard. It interacts, and computes nothing itself."""
