_target_: rlbuffers.ByEpisode
