"""Files on disk and on the hub: containers, the manifest, and safe writing."""
