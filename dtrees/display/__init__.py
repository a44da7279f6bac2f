"""Plot and text helpers for reports and explanations."""
