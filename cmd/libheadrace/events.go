package main

// #include "const.h"
import "C"

import (
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"sync"
)

// maxLogs bounds the events that wait for a caller who takes none. Only logs are dropped.
const maxLogs = 4096

type event struct {
	kind     C.int32_t
	level    slog.Level
	cookie   C.uint64_t
	text     string
	question handle
}

type eventQueue struct {
	changed *sync.Cond
	waiting []event
	ended   bool
}

var events = eventQueue{changed: sync.NewCond(new(sync.Mutex))}

func (q *eventQueue) post(e event) {
	q.changed.L.Lock()
	defer q.changed.L.Unlock()
	if e.kind == C.HEADRACE_EVENT_CHECK { // a reader waits, and a commit has just ended a loan for each tensor
		q.waiting = slices.Insert(q.waiting, 0, e)
	} else if e.kind != C.HEADRACE_EVENT_LOG || len(q.waiting) < maxLogs {
		q.waiting = append(q.waiting, e)
	}
	q.changed.Signal()
}

//export headrace_next_event
func headrace_next_event(out *C.headrace_event) C.bool {
	events.changed.L.Lock()
	defer events.changed.L.Unlock()
	for len(events.waiting) == 0 {
		if events.ended {
			return false
		}
		events.changed.Wait()
	}
	e := events.waiting[0]
	events.waiting = events.waiting[1:]
	next := C.headrace_event{kind: e.kind, level: C.int32_t(e.level), cookie: e.cookie, question: e.question}
	if e.kind == C.HEADRACE_EVENT_LOG {
		next.text = C.CString(e.text)
	}
	store(out, next)
	return true
}

//export headrace_end_events
func headrace_end_events() {
	events.changed.L.Lock()
	defer events.changed.L.Unlock()
	events.ended = true
	events.changed.Broadcast()
}

func newEventLog() slog.Handler {
	return slog.NewTextHandler(eventWriter{}, &slog.HandlerOptions{
		Level: slog.LevelDebug,
		ReplaceAttr: func(_ []string, attr slog.Attr) slog.Attr {
			if attr.Key == slog.TimeKey {
				return slog.Attr{}
			}
			return attr
		},
	})
}

// An eventWriter takes one record a call, as `level=WARN msg="a b" key=value`.
type eventWriter struct{}

func (eventWriter) Write(record []byte) (int, error) {
	level, text, _ := strings.Cut(strings.TrimSpace(string(record)), " msg=")
	if quoted, err := strconv.QuotedPrefix(text); err == nil {
		plain, _ := strconv.Unquote(quoted)
		text = plain + text[len(quoted):]
	}
	e := event{kind: C.HEADRACE_EVENT_LOG, text: text}
	err := e.level.UnmarshalText([]byte(strings.TrimPrefix(level, "level=")))
	events.post(e)
	return len(record), err
}
