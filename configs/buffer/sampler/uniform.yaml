# @package buffer
sampler: null
