"""What every other package uses: statuses, reading arguments and frames, and stored files."""
