"""The one place where bytes move: paths, plans, bounded parallel copying, and the commit."""
