package schedule

import "time"

// A bitset grows to the highest unit that is set.
type bitset []uint64

func (s bitset) get(unit Unit) bool { return int(unit/64) < len(s) && s[unit/64]>>(unit%64)&1 != 0 }

func (s *bitset) set(unit Unit) {
	if more := int(unit/64) + 1 - len(*s); more > 0 {
		*s = append(*s, make([]uint64, more)...)
	}
	(*s)[unit/64] |= 1 << (unit % 64)
}

// An average follows the last few durations. It is 0 before the first.
type average time.Duration

func (a *average) add(d time.Duration) {
	if *a == 0 {
		*a = average(max(d, 1))
	}
	*a += (average(d) - *a) / 8
}

func (a average) or(unknown time.Duration) time.Duration {
	if a == 0 {
		return unknown
	}
	return time.Duration(a)
}
