"""Speculative decoding gets more than one token from a pass, by proposing drafts and verifying them."""
