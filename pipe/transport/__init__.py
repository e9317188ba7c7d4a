"""Links carry bytes and matrices between workers, without going through Ray or knowing what they mean."""
