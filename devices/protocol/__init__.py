"""What a client and a device both speak: dtypes, specs, errors, instructions and programs."""
