"""Models that earlier releases pickled look for these classes here."""

from bitlinear.checkpoints.storage.manifest import Manifest
from bitlinear.record import LayerRecord

__all__ = ["LayerRecord", "Manifest"]
