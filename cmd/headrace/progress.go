package main

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vbauerster/mpb/v8"
	"github.com/vbauerster/mpb/v8/decor"
)

const (
	barInterval  = 100 * time.Millisecond
	lineInterval = 2 * time.Second
)

// A status is how far some work has come, in bytes.
type status struct {
	doing       string
	done, total int64 // total is 0 until it is known
	worked      int64 // the part of done that counts for the rate
}

// A meter words statuses.
type meter struct {
	began time.Time // when the last status without a total was seen
}

func (m *meter) describe(s status) string {
	if s.total == 0 {
		m.began = time.Now()
		return ""
	}
	return fmt.Sprintf(" %d%%, %s of %s, %s", int(100*float64(s.done)/float64(s.total)),
		formatSize(s.done), formatSize(s.total), formatRate(float64(s.worked)/time.Since(m.began).Seconds()))
}

// withProgress shows how work goes on while it runs: as a bar on a terminal, and
// as lines or log records elsewhere. It returns as soon as the work does.
func withProgress(poll func() status, work func() error) error {
	if logs.quiet() {
		return work()
	}
	finished := make(chan struct{})
	var display sync.WaitGroup
	defer display.Wait()
	defer close(finished)
	show := showLines
	if logs.isJSON() {
		show = showRecords
	} else if stderr.isScreen() {
		show = showBar
	}
	m := &meter{time.Now()}
	display.Go(func() { show(poll, m, finished) })
	return work()
}

func every(interval time.Duration, finished <-chan struct{}, do func()) {
	for ticks := time.Tick(interval); ; {
		select {
		case <-ticks:
			do()
		case <-finished:
			return
		}
	}
}

func showLines(poll func() status, m *meter, finished <-chan struct{}) {
	every(lineInterval, finished, func() {
		s := poll()
		stderr.line("%s%s", s.doing, m.describe(s))
	})
}

func showRecords(poll func() status, _ *meter, finished <-chan struct{}) {
	every(lineInterval, finished, func() {
		s := poll()
		logs.logger.Info("progress", "phase", s.doing, "done_bytes", s.done, "total_bytes", s.total)
	})
}

func showBar(poll func() status, m *meter, finished <-chan struct{}) {
	refresh, stopped := make(chan any), make(chan any)
	container := mpb.New(mpb.WithOutput(stderr.file), mpb.WithManualRefresh(refresh), mpb.WithShutdownNotifier(stopped))
	var bar *mpb.Bar
	var before, after atomic.Value
	text := func(v *atomic.Value) decor.Decorator {
		return decor.Any(func(decor.Statistics) string { return v.Load().(string) })
	}
	draw := func() {
		s := poll()
		before.Store(s.doing)
		after.Store(m.describe(s))
		if bar == nil {
			// Without a total of its own the bar never completes, so it may go back.
			bar, _ = container.Add(0, mpb.BarStyle().Build(), mpb.PrependDecorators(text(&before)), mpb.AppendDecorators(text(&after)))
		}
		bar.SetTotal(s.total, false)
		bar.SetCurrent(s.done)
		fmt.Fprint(stderr.file, "\r") // the echo of a key, such as ^C, would make the bar wrap
		select {
		case refresh <- nil:
		case <-stopped: // the terminal has gone
		}
	}
	every(barInterval, finished, func() {
		stderr.divert(container)
		draw()
	})
	stderr.undivert(func() {
		// Work that failed at once leaves no empty bar above its message.
		if bar != nil || poll().done > 0 {
			draw()
		}
		container.Shutdown()
	})
}
