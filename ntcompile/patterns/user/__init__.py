"""Rules made from users' own patterns."""
