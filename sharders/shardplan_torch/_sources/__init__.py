"""Whatever holds rows and is not our own folder: modules and training checkpoints."""
