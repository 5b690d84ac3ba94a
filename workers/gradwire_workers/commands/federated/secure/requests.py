"""The fields of a site's messages in a secure round. Bytes travel as base64."""

from base64 import b64decode
from typing import Annotated, Any

from pydantic import Field, PlainValidator

from gradwire.secure.limits import CIPHERTEXT_BYTES, MOST_MEMBERS, SECRET_BYTES, SHARE_BYTES
from gradwire_workers.commands.requests import OfSite, Tag
from gradwire_workers.federation.clients import ClientName
from gradwire_workers.runtime.schema import Count, Model


def _base64_of(size: int) -> PlainValidator:
    def read(given: Any) -> bytes:
        try:
            raw = b64decode(given, validate=True)
        except TypeError, ValueError:
            raise ValueError(f"it is not base64; it must be that of {size} bytes") from None
        if len(raw) != size:
            raise ValueError(f"it has {len(raw)} bytes, and must have {size}")
        return raw

    return PlainValidator(read, json_schema_input_type=str)


PublicKey = Annotated[bytes, _base64_of(SECRET_BYTES), Field(description="X25519: 32 bytes, in base64.")]
Digest = Annotated[bytes, _base64_of(SECRET_BYTES), Field(description="SHA-256: 32 bytes, in base64.")]
Share = Annotated[bytes, _base64_of(SHARE_BYTES)]


class SecureMessage(OfSite):
    session_id: str = Field(max_length=64, description="The status's `id`.")
    round: Count = Field(description="The round's number.")


class SecureKeys(SecureMessage):
    base_version: Count = Field(description="The version that the site will train from.")
    revision: str = Field(max_length=64, description="The status's `revision`.")
    cipher_key: PublicKey
    mask_key: PublicKey
    seed_digest: Digest


class DealtShares(Model):
    ciphertext: Annotated[bytes, _base64_of(CIPHERTEXT_BYTES)] = Field(
        description=f"The nonce, both shares under AES-GCM, its tag: {CIPHERTEXT_BYTES} bytes, in base64."
    )
    seed_share_digest: Digest
    key_share_digest: Digest


class SecureShares(SecureMessage):
    shares: dict[ClientName, DealtShares] = Field(
        max_length=MOST_MEMBERS, description="For each member, the sender too."
    )


class SecureUpdate(SecureMessage):
    """`masked` holds one uint64 tensor, `vector`."""

    tag: Tag = None


class SecureUnmask(SecureMessage):
    seed_shares: dict[ClientName, Share] = Field(
        {}, max_length=MOST_MEMBERS, description=f"By survivor: {SHARE_BYTES} bytes, in base64."
    )
    key_shares: dict[ClientName, Share] = Field(
        {}, max_length=MOST_MEMBERS, description="Likewise, by dealer that dropped out."
    )
