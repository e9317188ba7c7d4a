"""These modules run `pipe launch`, put load on it, and strike it with faults."""
