"""Who spoke when: segmentation, clustering, linking, turns, and their RTTM."""
