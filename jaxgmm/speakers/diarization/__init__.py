"""Who spoke when: segmentation, clustering, turns, and their RTTM."""
