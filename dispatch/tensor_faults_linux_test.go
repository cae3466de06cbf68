package dispatch_test

import (
	"context"
	"encoding/json"
	"testing"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch"
	"github.com/headrace/headrace/internal/testhost"
)

// standBy publishes or holds, says so, and never returns.
func (j job) standBy(engine *headrace.Engine, out *json.Encoder) {
	if j.Hold != "" {
		source, err := dispatch.ParseSource(j.Hold)
		must(err)
		_, err = dispatch.Open(context.Background(), engine, source, dispatch.OpenOptions{Timeout: patience})
		must(err)
	} else {
		alloc := onHost
		if j.OnGPU {
			alloc = onGPU
		}
		live, err := newModel(j.Publish).place(engine, alloc)
		must(err)
		_, err = dispatch.Publish(engine, live, dispatch.PublishOptions{})
		must(err)
	}
	must(out.Encode(report{Addr: engine.Addr()}))
	select {}
}

func TestGPUTensorsOfAnotherProcess(t *testing.T) {
	testhost.NeedGPU(t)
	_, addr := startServer(t, job{Publish: 1, OnGPU: true})
	c, m := open(t, newEngine(t, headrace.Config{}), addr), newModel(1)
	c.wantRead(t, m)
	c.alloc = onGPU
	want(t, "transport", c.wantRead(t, m).Transport, "shm")
	wantRandomSlices(t, c, m, 6)
}

func TestStuckReadersDoNotHoldAPublisher(t *testing.T) {
	t.Parallel()
	p := publish(t, newModel(1))
	dead, _ := startServer(t, job{Hold: p.Address()})
	dead.kill()
	p.begin(t, time.Hour, 0)
	p.commit(t, dispatch.Update{})
	frozen, _ := startServer(t, job{Hold: p.Address()})
	frozen.freeze(t)
	p.begin(t, 10*time.Millisecond, 1)
	p.commit(t, dispatch.Update{})
	p.begin(t, time.Hour, 0)
	check(t, p.Close())
}

func TestPublisherDiesDuringAReadAndRestarts(t *testing.T) {
	t.Parallel()
	child, addr := startServer(t, job{Publish: 1})
	c := open(t, newEngine(t, headrace.Config{}), addr)
	_, err := c.readAround(t.Context(), t, newModel(1), child.kill)
	wantError(t, err, headrace.ErrPeerLost, dispatch.ErrPartlyWritten.Error())
	startServer(t, job{Publish: 20, Listen: addr})
	check(t, c.Refresh(t.Context(), dispatch.Want{}))
	c.wantRead(t, newModel(20))
}

func TestSourceOfTensorsFreezes(t *testing.T) {
	t.Parallel()
	m := newModel(1)
	for name, j := range map[string]job{"served": {Serve: m.sharded().write(t)}, "published": {Publish: 1}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			child, addr := startServer(t, j)
			engine := newEngine(t, headrace.Config{Transport: headrace.TCP, Timeout: 3 * time.Second})
			c, err := tryOpen(t, engine, addr, dispatch.OpenOptions{Timeout: 3 * time.Second})
			check(t, err)
			child.freeze(t)
			c.wantRefusal(t, c.request(t, m), headrace.ErrTimeout)
			child.thaw()
			check(t, c.Refresh(t.Context(), dispatch.Want{}))
			c.wantRead(t, m)
		})
	}
}

func TestReadOutlivesItsServer(t *testing.T) {
	t.Parallel()
	m := largeModel(1)
	dir := files{"m.safetensors": m.file()}.write(t)
	child, addr := startServer(t, job{Serve: dir})
	c := open(t, overTCP(t), addr)
	r, err := c.readAround(t.Context(), t, m, func() {
		child.kill()
		child, _ = startServer(t, job{Serve: dir, Listen: addr})
	})
	check(t, err)
	r.wantFilled(t)

	child.kill()
	startServer(t, job{Serve: newModel(2).sharded().write(t), Listen: addr})
	c.wantRefusal(t, c.request(t, m), dispatch.ErrChanged, "no longer has version")
}
