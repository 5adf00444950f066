from encoderq import Segment, subtitles

SEGMENTS = [
    Segment(0, 1.5, "a <i>b</i> & {c}\n\n--> d"),
    Segment(2, 3, " "),
    Segment(3599.9996, 36_001.02, "e"),
]


def test_srt_has_no_tag_or_time_from_a_text():
    assert subtitles.srt(SEGMENTS) == (
        "1\n00:00:00,000 --> 00:00:01,500\na ‹i›b‹/i› & (c) --› d\n\n"
        "2\n01:00:00,000 --> 10:00:01,020\ne\n\n"
    )


def test_vtt_escapes_its_text():
    assert subtitles.vtt(SEGMENTS[:2]) == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\na &lt;i&gt;b&lt;/i&gt; &amp; {c} --&gt; d\n\n"
    )


def test_a_segment_ends_before_the_next_starts():
    given = [Segment(0, 30, "a"), Segment(29, 30, "b"), Segment(28, 31, "c")]
    assert [(x.start, x.end) for x in subtitles.without_overlaps(given)] == [
        (0, 28),
        (28, 28),
        (28, 31),
    ]
