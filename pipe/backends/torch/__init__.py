"""The torch back end runs on any torch device. It defines each op, and is the oracle for the others."""
