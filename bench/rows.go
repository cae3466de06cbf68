package main

import (
	"fmt"
	"runtime"
)

const (
	kib = 1 << 10
	mib = 1 << 20

	// bulk is the size of the large reads, and larger than the processor's cache.
	bulk = 256 * mib
)

// A row is one piece of work with its targets.
type row struct {
	name, work string
	inLab      bool
	prepare    func(*stage) (field, error)
}

var rows = []row{
	{name: "tcp", work: "256 MiB read, TCP", prepare: tcpRow},
	{name: "tcp-batch", work: "4 KiB reads in batches of 1,024, TCP", prepare: batchRow},
	{name: "tls", work: "256 MiB read, TLS", prepare: tlsRow},
	{name: "shm", work: "256 MiB read, shared memory", prepare: shmRow},
	{name: "rdma", work: "1 MiB reads, RDMA in the lab", prepare: rdmaRow, inLab: true},
	{name: "pull-large", work: "Verified pull of 2 GiB in 4 files, TCP", prepare: largePullRow},
	{name: "pull-small", work: "Verified pull of 20,000 small files, TCP", prepare: smallPullRow},
	{name: "disk-large", work: "The 2 GiB pull onto a disk", prepare: diskRow(largeTree)},
	{name: "disk-small", work: "The 20,000-file pull onto a disk", prepare: diskRow(smallTree)},
}

func tcpRow(s *stage) (field, error) {
	bare := newBuffers()
	sendfile, err := bare.tcpSendfile(s)
	return field{
		ours: s.bench("tcp", bulk, 1),
		peers: []entrant{
			s.ucx("UCX as it ships", 2.5, ucxTCP, bulk, 4, 1, 2),
			s.ucx("UCX tuned", 1.25, ucxTuned, bulk, 8, 1, 2),
		},
		limits: []entrant{bare.tcpWrite(), sendfile},
	}, err
}

func batchRow(s *stage) (field, error) {
	return field{
		ours:   s.bench("tcp", 4*kib, 1024),
		peers:  []entrant{s.ucx("UCX tuned", 3, ucxTuned, 4*kib, 60_000, 16, 64, 1024)},
		limits: []entrant{newBuffers().tcpWrite()},
	}, nil
}

func tlsRow(s *stage) (field, error) {
	peer, err := newBuffers().tls()
	peer.target = 0.9
	return field{ours: s.bench("tcp", bulk, 1, "--encrypt", "always"), peers: []entrant{peer}}, err
}

func shmRow(s *stage) (field, error) {
	return field{
		ours:   s.bench("shm", bulk, 1),
		peers:  []entrant{s.ucx("UCX", 2, ucxShared, bulk, 12, 1)},
		limits: []entrant{newBuffers().memcpy()},
	}, nil
}

func rdmaRow(s *stage) (field, error) {
	const depth = 4
	address, err := s.serve("bench", "--rdma-devices", "rxe0")
	return field{
		ours: s.bench("rdma", mib, 1, "--rdma-devices", "rxe1", "--in-flight", fmt.Sprint(depth), address),
		// Headrace gives each operation in flight a queue pair, so the peer may have them too.
		peers: []entrant{{name: "ib_read_bw", target: 0.9, settings: []setting{
			s.ibRead(1, depth), s.ibRead(depth, 1),
		}}},
	}, err
}

func largePullRow(s *stage) (field, error) {
	t, err := s.newTree(largeTree, s.tmpfs)
	if err != nil {
		return field{}, err
	}
	curl, err := t.curl(1)
	if err != nil {
		return field{}, err
	}
	rsync, err := t.rsync(2, false)
	if err != nil {
		return field{}, err
	}
	return t.field(t.cp(), curl, rsync)
}

func smallPullRow(s *stage) (field, error) {
	t, err := s.newTree(smallTree, s.tmpfs)
	if err != nil {
		return field{}, err
	}
	rsync, err := t.rsync(2, false)
	if err != nil {
		return field{}, err
	}
	return t.field(t.cp(), rsync)
}

func diskRow(files func() []file) func(*stage) (field, error) {
	return func(s *stage) (field, error) {
		disk, err := s.tempDir(*diskDir)
		if err != nil {
			return field{}, err
		}
		t, err := s.newTree(files, disk)
		if err != nil {
			return field{}, err
		}
		rsync, err := t.rsync(1, true)
		if err != nil {
			return field{}, err
		}
		return t.field(t.rawWrite(), rsync)
	}
}

// eachWidth makes the settings of a limit: one worker, and one and two for each core.
func eachWidth(unit string, run func(workers int) trial) []setting {
	settings := []setting{{"1 " + unit, run(1)}}
	for _, n := range []int{runtime.GOMAXPROCS(0), 2 * runtime.GOMAXPROCS(0)} {
		if n > 1 {
			settings = append(settings, setting{fmt.Sprintf("%d %ss", n, unit), run(n)})
		}
	}
	return settings
}
