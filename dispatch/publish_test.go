package dispatch_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch"
	"github.com/headrace/headrace/safetensors"
)

func (p publisher) begin(t testing.TB, wait time.Duration, wantCutOff int) {
	t.Helper()
	cutOff, err := p.BeginUpdate(t.Context(), wait)
	check(t, err)
	want(t, "readers cut off", cutOff, wantCutOff)
}

// write changes the tensors where they lie.
func (p publisher) write(t testing.TB, m model) {
	for i, live := range p.live {
		_, err := live.Region.WriteAt([]byte(m[i].data), live.Offset)
		check(t, err)
	}
}

func (p publisher) commit(t testing.TB, update dispatch.Update) {
	t.Helper()
	_, err := p.Commit(t.Context(), update)
	check(t, err)
}

// inBackground starts a call, and returns the way to wait for it.
func inBackground(t testing.TB, call func() error) func() error {
	wait := sync.OnceValue(call)
	go wait() //nolint:errcheck // the test's own call gets the result
	t.Cleanup(func() { _ = wait() })
	return wait
}

func TestRepeatedLoadsFollowUpdatesOnOneConnection(t *testing.T) {
	p := publish(t, newModel(1))
	c := open(t, newEngine(t, headrace.Config{}), p.Address())
	peer, err := p.engine.Accept(t.Context())
	check(t, err)
	for version := int64(2); version < 5; version++ {
		m := newModel(uint64(10 * version))
		c.Release()
		p.begin(t, patience, 0)
		p.write(t, m)
		p.commit(t, dispatch.Update{})
		c.wantRefusal(t, c.request(t, m), dispatch.ErrChanged, fmt.Sprint("version ", version-1))
		check(t, c.Refresh(t.Context(), dispatch.Want{Exactly: version}))
		want(t, "version", c.wantRead(t, m).Version.Number, version)
		c.Release()
		c.wantRead(t, m)
	}
	check(t, peer.Err())
}

func TestUpdateReplacesTensorsAndMetadata(t *testing.T) {
	old, next := newModel(1), model{newTensor(9, "other", "F16", 5, 5)}
	p := publish(t, old)
	c := open(t, overTCP(t), p.Address())
	c.wantRead(t, old)
	p.begin(t, 0, 1)
	check(t, p.live[0].Region.Close())
	_, err := p.Commit(t.Context(), dispatch.Update{})
	wantError(t, err, headrace.ErrClosed, "moved")
	live, err := next.place(p.engine, onHost)
	check(t, err)
	tied := live[0]
	tied.Name = "tied"
	p.commit(t, dispatch.Update{Tensors: append(live, tied), Version: 100})
	check(t, c.Refresh(t.Context(), dispatch.Want{}))
	want(t, "contents", fmt.Sprint(c.Version().Number, c.Tensors(), c.Metadata()), "100 [{other F16 [5 5]} {tied F16 [5 5]}] map[format:pt]")
	c.wantRead(t, append(next, tensor{tied.Tensor, next[0].data}))

	p.begin(t, 0, 1)
	p.commit(t, dispatch.Update{Metadata: map[string]string{"step": "7"}})
	check(t, c.Refresh(t.Context(), dispatch.Want{}))
	want(t, "metadata", fmt.Sprint(c.Metadata()), "map[step:7]")
	c.wantRead(t, next)

	check(t, live[0].Region.Close())
	_, err = c.Read(t.Context(), c.request(t, next).reads)
	wantError(t, err, headrace.ErrExportClosed, "without an update")
}

func TestUpdateWaitsForAReader(t *testing.T) {
	m := newModel(1)
	p := publish(t, m)
	c := open(t, overTCP(t), p.Address())
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	_, err := p.BeginUpdate(ctx, patience)
	wantError(t, err, context.DeadlineExceeded)
	open(t, overTCP(t), p.Address()).Release()

	begun := inBackground(t, func() error {
		_, err := p.BeginUpdate(t.Context(), time.Hour)
		return err
	})
	c.wantRead(t, m)
	c.wantRead(t, m)
	c.Release()
	check(t, begun())
	c.wantRefusal(t, c.request(t, m), dispatch.ErrChanged)
}

func TestUpdateDuringAReadFailsIt(t *testing.T) {
	m := newModel(1)
	p := publish(t, m)
	c := open(t, overTCP(t), p.Address())
	_, err := c.readAround(t.Context(), t, m, func() { p.begin(t, time.Millisecond, 1) })
	wantError(t, err, dispatch.ErrChanged)
	wantError(t, err, dispatch.ErrPartlyWritten)
}

func TestReadersRequireOrAwaitVersions(t *testing.T) {
	p, engine := publish(t, newModel(1)[1:2]), overTCP(t)
	c := open(t, engine, p.Address())
	wantError(t, c.Refresh(t.Context(), dispatch.Want{AtLeast: 2, Wait: time.Millisecond}), dispatch.ErrUnexpected, "has version 1, and 2 or later")
	refreshed := inBackground(t, func() error { return c.Refresh(t.Context(), dispatch.Want{AtLeast: 3, Wait: patience}) })
	for range 2 {
		p.begin(t, patience, 0)
		p.commit(t, dispatch.Update{})
	}
	check(t, refreshed())
	want(t, "version", c.Version().Number, 3)
	wantError(t, c.Refresh(t.Context(), dispatch.Want{Exactly: 2, Wait: time.Hour}), dispatch.ErrUnexpected, "has version 3, and 2 is")

	p.begin(t, patience, 0)
	refreshed = inBackground(t, func() error { return c.Refresh(t.Context(), dispatch.Want{}) })
	p.commit(t, dispatch.Update{})
	check(t, refreshed())
	want(t, "version", c.Version().Number, 4)

	refreshed = inBackground(t, func() error { return c.Refresh(t.Context(), dispatch.Want{AtLeast: 9, Wait: time.Hour}) })
	check(t, c.Close())
	wantError(t, refreshed(), headrace.ErrClosed)
}

func TestLoadsNeverMixVersions(t *testing.T) {
	t.Parallel()
	of := func(version int64) model {
		m := model{newTensor(0, "a", "U8", 100_000), newTensor(0, "b", "U8", 100_000)}
		for i := range m {
			m[i].data = string(bytes.Repeat([]byte{byte(version)}, len(m[i].data)))
		}
		return m
	}
	p := publish(t, of(1))
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	updated := inBackground(t, func() error {
		for version := int64(2); ; version++ {
			// Every other update cuts readers off, and the rest let them succeed.
			if _, err := p.BeginUpdate(ctx, time.Duration(version%2)*patience); err != nil {
				return err
			}
			p.write(t, of(version))
			p.commit(t, dispatch.Update{})
			time.Sleep(time.Duration(version%7) * 100 * time.Microsecond)
		}
	})
	c := open(t, newEngine(t, headrace.Config{}), p.Address())
	for loaded := 0; loaded < 30; {
		check(t, c.Refresh(t.Context(), dispatch.Want{AtLeast: c.Version().Number + 1, Wait: patience}))
		r := c.request(t, of(c.Version().Number))
		if _, err := c.Read(t.Context(), r.reads); !errors.Is(err, dispatch.ErrChanged) {
			check(t, err)
			r.wantFilled(t)
			loaded++
		}
	}
	stop()
	wantError(t, updated(), context.Canceled)
}

func TestPublisherRefusesMistakes(t *testing.T) {
	p := publish(t, newModel(1))
	wantError(t, tryPull(t, p.Address(), newDest(t), options{}), dispatch.ErrLive, "headrace.load")
	_, err := tryOpen(t, overTCP(t), p.Address()+"/sub", dispatch.OpenOptions{})
	wantError(t, err, nil, "subdirectory")
	_, err = dispatch.Publish(p.engine, nil, dispatch.PublishOptions{})
	wantError(t, err, nil, "already listens")
	_, err = dispatch.Publish(overTCP(t), nil, dispatch.PublishOptions{})
	wantError(t, err, nil, "does not listen")
	_, err = dispatch.Publish(listening(t), p.live, dispatch.PublishOptions{})
	wantError(t, err, nil, "another engine")
	_, err = p.Commit(t.Context(), dispatch.Update{})
	wantError(t, err, nil, "no update has begun")

	p.begin(t, 0, 0)
	_, err = p.BeginUpdate(t.Context(), 0)
	wantError(t, err, nil, "begun already")
	_, err = p.Commit(t.Context(), dispatch.Update{Version: 1})
	wantError(t, err, nil, "does not come after")
	for words, spoil := range map[string]func(*dispatch.LiveTensor){
		"two tensors":   func(l *dispatch.LiveTensor) { l.Name = "embed" },
		"unknown dtype": func(l *dispatch.LiveTensor) { l.DType = "float32" },
		"out of range":  func(l *dispatch.LiveTensor) { l.Offset = l.Region.Size() - 1 },
		"64 dimensions": func(l *dispatch.LiveTensor) { l.Shape = make([]int64, 65) },
	} {
		tensors := []dispatch.LiveTensor{p.live[0], p.live[1]}
		spoil(&tensors[1])
		_, err = p.Commit(t.Context(), dispatch.Update{Tensors: tensors})
		wantError(t, err, nil, words)
	}
	check(t, p.Close())
	_, err = p.Commit(t.Context(), dispatch.Update{})
	wantError(t, err, headrace.ErrClosed)
}

func TestAnotherPublisherAtTheAddressIsAnotherVersion(t *testing.T) {
	m := newModel(1)
	p := publish(t, m)
	c := open(t, overTCP(t), p.Address())
	check(t, p.Close())
	c.wantRefusal(t, c.request(t, m), headrace.ErrPeerLost)
	next, err := dispatch.Publish(p.engine, p.live, dispatch.PublishOptions{})
	check(t, err)
	defer next.Close()
	c.wantRefusal(t, c.request(t, m), dispatch.ErrChanged)
	check(t, c.Refresh(t.Context(), dispatch.Want{}))
	c.wantRead(t, m)
}

func TestManySmallRegionsTakeFewRequests(t *testing.T) {
	t.Parallel()
	p, m := publish(t, newModel(1)[:1]), newModel(1)[:1]
	tensors, slices := p.live, []*safetensors.Slice{nil}
	for i := range 700 {
		next := newTensor(uint64(i), fmt.Sprint(i), "F32", 30, 40)
		region, err := p.engine.Register([]byte("gap" + next.data))
		check(t, err)
		m, tensors = append(m, next), append(tensors, dispatch.LiveTensor{Tensor: next.Tensor, Region: region, Offset: 3})
		slices = append(slices, &safetensors.Slice{Dim: i % 2, Start: 1, Stop: 29})
	}
	p.begin(t, 0, 0)
	p.commit(t, dispatch.Update{Tensors: tensors})
	c := open(t, overTCP(t), p.Address())
	c.wantRead(t, m, slices...)
	requests := int64(0)
	for _, traffic := range c.engine.Stats().Traffic {
		requests += traffic.Requests
	}
	want(t, "fewer than 50 requests were made", requests < 50, true)
	c.Release()
	c.wantRead(t, m)
	check(t, c.Refresh(t.Context(), dispatch.Want{}))
	_, err := c.readAround(t.Context(), t, m, func() { p.begin(t, time.Millisecond, 1) })
	wantError(t, err, dispatch.ErrChanged)
}
