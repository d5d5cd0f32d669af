"""Clips and frames from a video file."""

from keras_janus.media.video.clips import CLIP_FPS, is_video, read_clips, read_frames
from keras_janus.media.video.decoder import VideoError, VideoSource

__all__ = ["CLIP_FPS", "VideoError", "VideoSource", "is_video", "read_clips", "read_frames"]
