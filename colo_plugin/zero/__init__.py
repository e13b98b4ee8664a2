"""The chunk engine: ZeRO stages and placement. Internal."""
