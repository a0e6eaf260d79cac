"""The beta-process HMM of Fox, Hughes, Sudderth and Jordan (2014), and its sampler."""
