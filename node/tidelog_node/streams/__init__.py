"""The stream type: entries, segments, trimming, producers, consumer groups and policies."""
