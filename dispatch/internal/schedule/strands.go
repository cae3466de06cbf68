package schedule

// A strand is the units of one large file, or of one directory's small files.
// File systems serialise writes to a file and creations in a directory, so
// workers share a strand only when there are no others.
type strand struct {
	key       int32
	next, end Unit
	workers   int
}

func (s *strand) leave() {
	if s != nil {
		s.workers--
	}
}

// strands is the order in which a puller takes units from its sources.
type strands struct {
	waiting []*strand // none is empty
	last    *strand   // the one that grew last, even if it is empty now
}

func (q *strands) add(key int32, unit Unit) {
	if q.last == nil || q.last.key != key {
		q.last = &strand{key: key, next: unit, end: unit}
	}
	if q.last.next == q.last.end {
		q.waiting = append(q.waiting, q.last)
	}
	q.last.end++
}

// take returns the next wanted unit of the first strand that has the fewest
// workers. The strand is nil if there is none.
func (q *strands) take(wanted func(Unit) bool) (Unit, *strand) {
	for len(q.waiting) > 0 {
		best := 0
		for i := 1; i < len(q.waiting) && q.waiting[best].workers > 0; i++ {
			if q.waiting[i].workers < q.waiting[best].workers {
				best = i
			}
		}
		s := q.waiting[best]
		unit := s.next
		if s.next++; s.next == s.end { // close the gap from the front, which is near
			copy(q.waiting[1:], q.waiting[:best])
			q.waiting = q.waiting[1:]
		}
		if wanted(unit) {
			s.workers++
			return unit, s
		}
	}
	return 0, nil
}
