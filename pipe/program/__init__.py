"""This package holds the ops that models are written in, and the flat programs that back ends run."""
