"""The whole pipeline on throwaway servers, checked against what its input must lead to."""
