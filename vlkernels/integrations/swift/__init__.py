"""The plugin for ms-swift's trainers. `vlkernels plugin-path swift` prints the file that ms-swift loads."""

__all__: list[str] = []
