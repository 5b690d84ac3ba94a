"""The numbers that both sides of the protocol must agree on."""

FEWEST_MEMBERS = 3
MOST_MEMBERS = 100

SECRET_BYTES = 32  # of a seed, a key or a digest
SHARE_BYTES = 33
NONCE_BYTES = 12
CIPHERTEXT_BYTES = NONCE_BYTES + 2 * SHARE_BYTES + 16


def least_threshold(members: int) -> int:
    """With half or fewer, a server could get a member's seed from one half and its key from the other."""
    return max(FEWEST_MEMBERS, members // 2 + 1)
