"""Which kernel variant runs a call: `tiling` lists them, `cost` times them, `plan` picks one."""
