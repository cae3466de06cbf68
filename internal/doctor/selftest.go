package doctor

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/internal/bench"
)

// A trial reads and writes one kind of memory over one path.
type trial struct {
	name   string
	memory bench.Memory
	// indirect says what it means if the reads needed the owner's help. It is
	// empty where they always do.
	indirect string
}

var (
	plainTrials = map[headrace.Transport][]trial{
		headrace.SharedMemory: {
			{"shm, engine's memory", bench.Host, "the memory could not be mapped, which costs a second copy"},
			{"shm, caller's memory", bench.Caller, "process_vm_readv is denied, which costs a second copy; " +
				"allocate through the engine, or allow the call (in a container, the SYS_PTRACE capability)"},
			{"shm, files", bench.File, ""},
			{"shm, GPU", bench.CUDA, "CUDA IPC does not work, so the bytes went through the host; containers must share an IPC namespace"},
		},
		headrace.RDMA: {
			{"rdma, direct", bench.Host, "the memory could not be registered, so it was copied; raise the memlock limit"},
			{"rdma, owner-driven", bench.File, ""},
			{"rdma, GPU", bench.CUDA, "GPUDirect does not work, so the bytes went through the host; " +
				"use NVIDIA's open kernel driver or load nvidia-peermem, and see --log-level debug"},
		},
		headrace.TCP: {{"tcp, memory", bench.Host, ""}, {"tcp, files", bench.File, ""}, {"tcp, GPU", bench.CUDA, ""}},
	}
	encryptedTrials = map[headrace.Transport][]trial{headrace.TCP: {{"tls", bench.Host, ""}}}
)

func selfTest(ctx context.Context, config headrace.Config, report func(Check)) (err error) {
	child, err := bench.StartChild(ctx, config)
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(child.Close(), err) }() // its death would be the cause

	if config.Encrypt != headrace.EncryptAlways {
		if err := runTrials(ctx, config, child.Addr, plainTrials, report); err != nil {
			return err
		}
	}
	if config.Encrypt == headrace.EncryptNever || !allows(config, headrace.TCP) {
		return nil
	}
	config.Encrypt, config.Transport = headrace.EncryptAlways, headrace.TCP
	return runTrials(ctx, config, child.Addr, encryptedTrials, report)
}

func runTrials(ctx context.Context, config headrace.Config, address string, trials map[headrace.Transport][]trial, report func(Check)) error {
	engine, err := headrace.New(config)
	if err != nil {
		return err
	}
	defer engine.Close()
	peer, err := engine.Connect(ctx, address)
	if err != nil {
		return err
	}
	for _, path := range peer.Paths(ctx) {
		if !allows(config, path.Transport) {
			continue
		}
		if path.Err != nil {
			report(unusable(config, path))
			continue
		}
		for _, t := range trials[path.Transport] {
			if _, noGPU := headrace.GPUs(); t.memory == bench.CUDA && noGPU != nil {
				continue
			}
			check := t.run(ctx, engine, peer, path.Transport)
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			report(check)
		}
	}
	return nil
}

func (t trial) run(ctx context.Context, engine *headrace.Engine, peer *headrace.Peer, via headrace.Transport) Check {
	// The blocks are large enough to go by reference, and the whole fits the usual memlock limit.
	cell := bench.Cell{Op: bench.Read, Memory: t.memory, Block: 128<<10 + 1, Batch: 4, InFlight: 1}
	read, err := bench.Run(ctx, engine, peer, cell, headrace.Via(via))
	if err == nil {
		cell.Op = bench.Write
		_, err = bench.Run(ctx, engine, peer, cell, headrace.Via(via))
	}
	const passed = "read and wrote the right bytes"
	switch {
	case err != nil:
		return Check{t.name, Failed, fmt.Sprintf("%s: %v", cell.Op, err)}
	case t.indirect != "" && !read.Direct:
		return Check{t.name, Warning, passed + ", but " + t.indirect}
	case t.memory == bench.Caller && onlyChildrenReadable():
		return Check{t.name, OK, passed + "; kernel.yama.ptrace_scope may deny process_vm_readv between unrelated processes, which then copy twice"}
	case t.memory == bench.Caller:
		return Check{t.name, OK, passed + "; process_vm_readv is allowed"}
	}
	return Check{t.name, OK, passed}
}

// onlyChildrenReadable reports whether Yama is on, in which case reading our own child proves little.
func onlyChildrenReadable() bool {
	scope, _ := os.ReadFile("/proc/sys/kernel/yama/ptrace_scope") // absent without Yama
	return !slices.Contains([]string{"", "0"}, strings.TrimSpace(string(scope)))
}
