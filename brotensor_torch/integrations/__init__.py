"""The pack inside other libraries' models. Its public names are exported by `brotensor_torch`."""
