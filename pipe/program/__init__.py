"""The ops that models are written in, and the flat programs that back ends run."""
